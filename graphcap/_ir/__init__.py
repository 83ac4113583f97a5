"""Plain records and the Protocols between layers. Nothing here imports Warp, torch or CUDA."""
