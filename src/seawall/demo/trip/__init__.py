"""A travel agency: three booking services, and the workflow that books a trip with them."""
