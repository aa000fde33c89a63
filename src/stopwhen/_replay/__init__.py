"""Read past runs in the forms that users have, and ask a policy about them."""
