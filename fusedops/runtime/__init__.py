"""What every op shares: registration, argument checks, backend choice and launching."""
