"""What every process needs: errors, the lifeline to the launcher, logs, and its share of memory and cores."""
