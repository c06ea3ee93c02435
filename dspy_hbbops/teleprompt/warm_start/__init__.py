"""Starting a run from the prompts and scores of an earlier one."""
