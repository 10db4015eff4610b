"""System identification: fits the servo model to joint logs.

In the shapes of arrays, J counts joints, K the fitted settings of one joint, C candidate fits, L logs and T timesteps.
"""
