"""The least logit that min-p, top-k and top-p keep, found without sorting the vocabulary."""
