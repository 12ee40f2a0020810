"""What every layer uses: errors, regions and tilings, and the geometry of axes."""
