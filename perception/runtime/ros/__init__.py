"""ROS 2: a node that publishes poses, and a driver. They use the user's own rclpy, which is imported on first use."""
