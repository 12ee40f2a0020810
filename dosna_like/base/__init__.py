"""What every layer uses: errors, regions and tilings, the geometry of axes, threads and memory."""
