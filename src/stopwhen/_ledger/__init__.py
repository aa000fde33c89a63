"""Model calls, their usage and prices, and the accounts that pay for them."""
