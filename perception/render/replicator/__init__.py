"""The RTX renderer: scenes are written as plain USD, and drawn by Isaac Sim's Replicator in a process of its own.

`renderer` joins the steps. `usd_base` and `usd_scene` write the scenes, `process` talks to `worker`, which runs inside
Isaac Sim, and `frames` checks what comes back.
"""
