"""Results for people and for programs: a table, JSON, and a page of charts."""
