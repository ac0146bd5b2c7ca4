"""What scripts pass as `strategy=`."""

from fleettrain.strategies.engine import Strategy as Strategy
