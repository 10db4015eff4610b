"""The RTX renderer: scenes are written as plain USD, and drawn by Isaac Sim's Replicator in a process of its own.

`renderer` joins the steps. `shared_scenes` samples scenes that one step can draw together, and `layout` sizes the stage
for them. The `usd_` modules write them, `process` talks to `worker`, which runs inside Isaac Sim, and `frames` checks
what comes back.
"""
