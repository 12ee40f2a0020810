"""From graphs and resources to passes. Nothing here reads data or talks to other ranks."""
