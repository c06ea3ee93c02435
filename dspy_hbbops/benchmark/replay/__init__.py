"""Score tables: recording them, and replaying methods on them."""
