"""Users' functions, as steps that can be compared, cut and replayed."""
