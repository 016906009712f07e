"""Users' rewards and environments run in processes of their own, so that none can stall or end a sampler."""
