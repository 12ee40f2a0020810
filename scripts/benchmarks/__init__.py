"""The benchmark: each job runs us and our peers on the same data, each in a process of its own."""
