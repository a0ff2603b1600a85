"""Small runs that are really trained, healthy and ruined, on seeded synthetic data."""
