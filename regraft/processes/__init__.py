"""Child processes, which do all the heavy work and never outlive the flow."""
