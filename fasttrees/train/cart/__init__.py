"""Python drivers that build and prune CART trees and forests."""
