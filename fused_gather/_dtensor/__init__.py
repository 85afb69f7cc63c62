"""The DTensor switch, and every use of the private names of DTensor and Dynamo."""
