"""From a task on the user's shapes to a launch, planned once for each layout."""
