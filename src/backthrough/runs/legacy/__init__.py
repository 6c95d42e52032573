"""Some stored models need arithmetic that nothing trains any more. It is frozen, so that their numbers stay."""
