"""The job table and its operations, which need a store and none of the user's code."""
