"""A cohort's bags of tiles and features, cached; and what a method implements to be fitted on them."""
