"""What the operating system offers: cores, memory, threads, files and locks."""
