"""From data and options to theta: the choice of route, and the routes."""
