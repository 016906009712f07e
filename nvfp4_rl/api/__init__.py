"""`nvfp4_rl.run` and `nvfp4_rl.Policy`. The ranks are processes of their own, so a failure leaves the caller whole."""
