"""What rests on keys: the index, lookups, compaction and erasing."""
