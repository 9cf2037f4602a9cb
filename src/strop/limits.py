"""Limits on what strop accepts. Each is far above real models; assign to one to change it."""

max_rank = 16
max_nodes = 1_000_000  # primitive nodes recorded for one model, unrolled loops included
max_nesting = 32  # subgraphs within subgraphs
max_tree_depth = 10_000  # of a decision tree
max_tensor_bytes = 4 << 30
max_arena_bytes = 16 << 30
max_specializations = 64  # plans that one model keeps in memory
max_specialization_bytes = 1 << 30  # what they may add to the largest of them
max_prefix_bytes = 1 << 30  # keys and values that a Decoder keeps for later prompts; 0 keeps none
max_audio_seconds = 24 * 3600
max_cache_bytes = 16 << 30
max_cache_share = 0.25  # of the room on its disk: what is free, and what the cache itself takes
max_cache_entries = 10_000
