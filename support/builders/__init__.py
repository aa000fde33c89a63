"""The agents, tools and runs that several test files of one integration build alike."""
