"""Cameras, poses, views and PnP, on numpy and OpenCV."""
