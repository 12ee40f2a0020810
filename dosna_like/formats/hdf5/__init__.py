"""All that we know of HDF5's bytes. h5py parses and creates metadata; we move the data ourselves."""
