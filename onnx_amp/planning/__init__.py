"""Decides a precision and a reason for every node. Changes nothing."""
