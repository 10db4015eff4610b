"""Cameras, poses, crops and PnP. It needs only numpy and OpenCV."""
