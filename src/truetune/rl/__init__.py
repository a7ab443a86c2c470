"""Reinforcement learning: rewards, tools and rollouts."""
