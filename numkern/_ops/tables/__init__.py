"""What embedding, embedding_bag and SparseRows share."""
