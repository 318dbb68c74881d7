"""Goal contexts: prepare conversations, infer their users' goals, and judge what distilling them did."""
