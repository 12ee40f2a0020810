"""The cut language, in which cuts, new columns and histograms are written."""
