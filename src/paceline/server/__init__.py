"""Parameter servers: the shards that they hold, their process, and the workers' end."""
