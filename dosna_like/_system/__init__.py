"""What the host offers: cores, memory and threads."""
