"""Plan ids, audits of replays, and the certificates that they give."""
