"""What unattended runs need: knowing when there is nothing to do, surviving their machine, and keeping disks clear."""
