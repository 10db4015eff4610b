"""Camera and hand-eye calibration with a printed ChArUco board, and the capture and labelling of photos."""
