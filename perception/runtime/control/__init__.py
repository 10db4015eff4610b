"""Runs the policy on the robot, behind a safety filter."""
