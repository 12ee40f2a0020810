"""Tables in files, and in the types of other libraries."""
