"""This file keeps tests/ off the import path, where folders such as `kernels` would pass for installed packages."""
