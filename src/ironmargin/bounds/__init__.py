"""Sound bounds on a network's margins over an ℓp ball."""
