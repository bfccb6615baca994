"""Shows what products become, and how long they take."""
