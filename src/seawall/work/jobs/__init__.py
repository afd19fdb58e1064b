"""The data types of jobs, and the functions that read and manage jobs without their tasks."""
