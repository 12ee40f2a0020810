"""TIFF images and stacks. `tifffile` parses them, and decodes their strips and tiles."""
