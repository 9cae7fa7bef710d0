# This repository judges fp8gate's built-in model. The configs under examples/ belong to the projects there.
