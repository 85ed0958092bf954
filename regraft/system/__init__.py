"""What any part may need of the machine: processes, hardware, atomic folders, locks and remote storage."""
